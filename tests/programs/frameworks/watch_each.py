"""Watches each program here as written and with its leak switched on, and prints the reports as JSON.

Usage: watch_each.py DEVICE PROGRAM…  The libraries take far longer to import than the programs to run,
so they are imported once, and each run is a fork.
"""

import json
import os
import runpy
import sys
import traceback

import whyoom

device, *programs = sys.argv[1:]
programs = [os.path.join(os.path.dirname(__file__), program) for program in programs]
for program in programs:
    runpy.run_path(program)

for program in programs:
    for leak in (False, True):
        if os.fork() == 0:
            try:
                with whyoom.watch() as watched:
                    runpy.run_path(program)["main"](device, leak)
                report = {"text": str(watched.report), **watched.report.to_dict()}
                print("\nreport", os.path.basename(program), leak, json.dumps(report), flush=True)
            except BaseException:
                traceback.print_exc()
            os._exit(0)
        os.wait()
