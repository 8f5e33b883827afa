"""`fastmb demo`."""

import tempfile
from pathlib import Path

from fastmb.cli.terminal import print_stdout


def demo() -> None:
    """Train, evaluate and recommend on a generated log."""
    from fastmb import Recommender, read_events
    from fastmb.data import synthetic

    with tempfile.TemporaryDirectory(prefix="fastmb-") as temp_directory:
        log = synthetic.to_event_frame(synthetic.shop())
        log.to_csv(path := Path(temp_directory, "events.csv"), index=False)
        print_stdout(f"A generated shop log:\n{log.tail(3).to_string(index=False)}\n")
        data = read_events(path)
    print_stdout(f"{data.summary()}\n")
    recommender = Recommender().fit(data, evaluate=True)
    print_stdout(
        f"Accuracy on the purchases among the last tenth of the events.\n\n{recommender.report}\n"
    )
    recommendations = recommender.recommend(["u1", "u2", "newcomer"], k=3)
    print_stdout(f"Recommendations:\n{recommendations.to_string(index=False)}\n")
    print_stdout("On your own log:\n  fastmb train events.csv --output shop.model")
    print_stdout("  fastmb recommend shop.model -k 10 --output recs.csv")
