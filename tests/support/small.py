"""The command line, with tasks so small that a few megabytes make a job of many steps."""

import signal

from tfshards._build import sorted_parts
from tfshards._cli.main import main
from tfshards._flow import flow
from tfshards._sources.records import options

if __name__ == "__main__":
    # As in a terminal. Tests that a shell starts in the background inherit an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    flow.BLOCK_SIZE, options.TASK_SIZE = 1 << 15, 1 << 17
    flow.BATCH_BYTES, flow.TASK_BYTES = 1 << 15, 1 << 17
    sorted_parts.SORTED_BYTES = 1 << 19
    main()
