"""HTML from templates. Every value is escaped, so users' names stay text."""

from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jinja2 import Environment


@cache
def _environment() -> "Environment":
    import jinja2  # slow to load

    return jinja2.Environment(
        loader=jinja2.PackageLoader("shardplan.render"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )


def rendered(template: str, **values: object) -> str:
    """A file of `templates/`, filled in."""
    return _environment().get_template(template).render(values)


def stacked(*parts: object) -> str:
    """Paragraphs, and things that show themselves, one below another. Empty ones are left out."""
    return rendered("parts.html", parts=parts)
