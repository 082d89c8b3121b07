"""Tables, text, charts and pages from plain values. It knows no plans."""
