"""Fills in the HTML templates, and recognises a page that fedplat wrote."""

from __future__ import annotations

import base64
from pathlib import Path
from typing import Any

from fedplat.core.errors import InputError

_GENERATOR_TAG = b'<meta name="generator" content="fedplat">'


def render(template: str, **values: Any) -> str:
    import jinja2

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("fedplat.reports", ""), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.filters["image"] = lambda svg: "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()
    return templates.get_template(template).render(**values)


def check_replaceable(path: Path) -> None:
    if path.exists() and not (path.is_file() and _GENERATOR_TAG in path.read_bytes()[:1000]):
        raise InputError(f"{path} exists, and is not a fedplat report. Move it, or write somewhere else.")
