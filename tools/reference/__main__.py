"""Write the named reference pages, or all of them."""

import sys

from tools.reference import generated, page_names

for path, text in generated(*(sys.argv[1:] or page_names())):
    path.write_text(text, encoding="utf-8")
