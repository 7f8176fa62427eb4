"""Template rendering and text formatting that escape user data for HTML and terminals."""

import textwrap

import jinja2

from dinex.reports import charts


def render_template(template: str, **values: object) -> str:
    """Render the file `template` from templates/, with `values` HTML-escaped."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dinex.reports", "templates"),
        autoescape=True,
        keep_trailing_newline=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = format_percent
    environment.filters["thousands"] = "{:,}".format
    return environment.get_template(template).render(values, charts=charts)


def format_percent(fraction: float | None) -> str:
    """Return `fraction` as a percentage, or "none" if it was not measured."""
    return "none" if fraction is None else f"{fraction:.1%}"


def format_single_line(text: str) -> str:
    """Return `text` as one line of at most 500 printable characters."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    return textwrap.shorten(printable, 500, placeholder=" …")
