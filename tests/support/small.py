"""The command line, with tasks so small that a few megabytes make a job of many steps."""

import signal

from tfshards._build import shuffle
from tfshards._cli.main import main
from tfshards._sources import source
from tfshards._sources.records import options

if __name__ == "__main__":
    # As in a terminal. Tests that a shell starts in the background inherit an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    options.BLOCK_SIZE, options.TASK_SIZE = 1 << 15, 1 << 17
    source.BATCH_BYTES, source.TASK_BYTES = 1 << 15, 1 << 17
    shuffle.SORTED_BYTES = 1 << 19
    main()
