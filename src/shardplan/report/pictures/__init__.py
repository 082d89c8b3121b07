"""Plans, strategies and sweeps as SVG."""

from shardplan.report.pictures.canvas import Picture
from shardplan.report.pictures.frame import Axis
from shardplan.report.pictures.lines import line_plot

__all__ = ["Axis", "Picture", "line_plot"]
