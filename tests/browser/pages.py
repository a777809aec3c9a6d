"""Reading the dashboard's pages as a person would."""

SCRIPT = '"><script>alert(1)</script>'
RED = "rgb(192, 39, 29)"
PHONE = {"viewport": {"width": 390, "height": 700}}

# Each piece of a table's text that lies beyond the screen, and each number that is split over two lines.
_UNREADABLE = r"""() => {
  const faults = [], range = document.createRange();
  if (document.documentElement.scrollWidth > innerWidth) faults.push("The page is wider than the screen.");
  for (const cell of document.querySelectorAll("td, dd")) {
    const texts = document.createTreeWalker(cell, NodeFilter.SHOW_TEXT);
    for (let text; cell.checkVisibility() && (text = texts.nextNode()); ) {
      range.selectNode(text);
      if (range.getBoundingClientRect().right > innerWidth) faults.push(`Off screen: ${text.data}`);
      const isFigure = text.data.trim().length < 16;
      for (const number of text.data.matchAll(isFigure ? /\d[\d,.:]*(%| h| min)?/g : /\d+[,.:]\d+/g)) {
        range.setStart(text, number.index);
        range.setEnd(text, number.index + number[0].length);
        if (range.getClientRects().length > 1) faults.push(`Broken: ${number[0]}`);
      }
    }
  }
  return faults;
}"""


def unreadable(page):
    return page.evaluate(_UNREADABLE)


def tile(page, name):
    return page.locator(".tiles div", has=page.get_by_text(name, exact=True))


def figures(page, part):
    """The terms in that part of the page, each with its value."""
    terms, values = (page.locator(f"{part} {tag}").all_inner_texts() for tag in ("dt", "dd"))
    return {term.strip(): " ".join(value.split()) for term, value in zip(terms, values, strict=True)}


def titles(page, kind):
    return page.locator(f"#plan rect.{kind} title").all_text_contents()
