"""Measure training throughput in videos per second, and the fraction of time spent loading data.

python -m benchmarks.epoch UCF101_DIRECTORY [NAME=VALUE ...]
"""

import sys
import tempfile

from twoview.cli import parse_settings
from twoview.experiment import train

if __name__ == "__main__":
    # The first epoch is a warm-up. Random weights have the same cost as pretrained ones.
    settings = {"epochs": "2", "batch_size": "16", "weights": "random", "allow_missing": "true"}
    with tempfile.TemporaryDirectory() as directory:
        run = train(
            "gag-timesformer-ucf101",
            sys.argv[1],
            directory,
            **settings | parse_settings(sys.argv[2:]),
        )
        last_epoch = run.table("log").iloc[-1]
        videos_per_second = run.record["data"]["videos"]["train"] / last_epoch["seconds"]
        data_wait_fraction = last_epoch["data_seconds"] / last_epoch["seconds"]
        print(
            f"{run.record['hardware']}: {videos_per_second:.1f} videos per second, "
            f"{data_wait_fraction:.0%} waiting for data"
        )
