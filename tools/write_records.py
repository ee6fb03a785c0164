#!/usr/bin/env python3
"""Writes a MindRecord plug-in's rows as a dataset. Unknown flags go to the plug-in."""

from absl import app, flags

import tfshards
from tfshards._cli.running import as_command, write_and_summarize

OWN = flags.FlagValues()  # Apart from absl's own, which would take a plug-in's --v or --log_dir.
flags.DEFINE_string("mindrecord_script", "template", "The package of mr_api.py.", flag_values=OWN)
flags.DEFINE_string("mindrecord_file", None, "The dataset's folder.", OWN, required=True)
flags.DEFINE_integer("mindrecord_partitions", 1, "The number of shards.", flag_values=OWN)
flags.DEFINE_enum("bad_rows", "fail", ["fail", "skip"], "For rows that do not fit.", OWN)
flags.DEFINE_string("mindrecord_version", None, "With one, a rerun resumes.", flag_values=OWN)
flags.DEFINE_integer("mindrecord_workers", 8, "The number of processes.", flag_values=OWN)


def parse(argv: list[str]) -> list[str]:
    flags.FLAGS(argv[:1])
    if {"-h", "--help"}.intersection(argv):
        print(f"{__doc__}\n{OWN.get_help(include_special_flags=False)}")
        raise SystemExit
    try:
        return OWN(argv, known_only=True)
    except flags.Error as error:
        raise SystemExit(f"Error: {error}") from None


def main(argv: list[str]) -> None:
    options = {"num_shards": OWN.mindrecord_partitions, "workers": OWN.mindrecord_workers}
    with as_command():
        write_and_summarize(
            lambda: tfshards.convert(
                OWN.mindrecord_script,
                OWN.mindrecord_file,
                args=argv[1:],
                bad_rows=OWN.bad_rows,
                version=OWN.mindrecord_version,
                **options,
            )
        )


if __name__ == "__main__":
    app.run(main, flags_parser=parse)
