"""Record tools that belong to no framework. Afterwards: arcaeon-instrument log --full"""

from pathlib import Path

from arcaeon_instrument import Recorder, attach, context, record_tool

recorder = Recorder("reports", principal="cron://nightly")


@record_tool(recorder=recorder)
def write_report(path: Path, total: int) -> str:
    path.write_text(f"Total: {total}\n")
    attach(path)
    return "written"


with context(subject="customer-812"):
    print(write_report(Path("report.txt"), 4900))
