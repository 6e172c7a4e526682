"""Looking at a net without running it."""

from netrun.inspection.checking import check
from netrun.inspection.nets import choose_net, draw_svg
from netrun.inspection.starters import write_starter
from netrun.inspection.summary import Summary, summarize

__all__ = ["Summary", "check", "choose_net", "draw_svg", "summarize", "write_starter"]
