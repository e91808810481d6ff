"""Finish a rendered page: link to its sections, and mark where long names may break.

Users' text is escaped by then, so every "<" in the page starts one of the templates' own tags.
"""

import re

_LINKS = "<nav></nav>"
_HEADING = re.compile(r"<h2[^>]*>(.*?)</h2>", re.DOTALL)
_TAG = re.compile(r"<[^>]*>")
# The first alternative skips what cannot hold a <wbr>. The second is a long run with no space.
_LONG_NAME = re.compile(r"<(svg|head)\b.*?</\1>|<[^>]*>|([^\s<]{17,})", re.DOTALL)
_JOINT = re.compile(r"(?<=[_/])(?=[^_/])|(?<=[^\W\d][.,])(?=[^\W\d])")


def with_section_links(page: str) -> str:
    """Fill the page's empty <nav> with a link to each <h2>, if there are several."""
    links: list[str] = []

    def anchored(heading: re.Match[str]) -> str:
        anchor = f"section-{len(links) + 1}"
        links.append(f'<a href="#{anchor}">{_TAG.sub("", heading[1])}</a>')
        return f'<div class="anchor" id="{anchor}"></div>{heading[0]}'

    linked = _HEADING.sub(anchored, page)
    if len(links) < 2:
        return page.replace(_LINKS, "")
    return linked.replace(_LINKS, f'<nav aria-label="Sections">{" ".join(links)}</nav>')


def with_word_breaks(page: str) -> str:
    """Let a long name wrap after an underscore, a slash or a dot, as it would at a space."""
    return _LONG_NAME.sub(lambda one: _JOINT.sub("<wbr>", one[2]) if one[2] else one[0], page)
