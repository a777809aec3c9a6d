from tools.decision.example import decide
from tools.decision.picture import PATH, svg

PATH.write_text(svg(decide()), encoding="utf-8")
