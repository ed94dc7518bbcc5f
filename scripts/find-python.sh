#!/bin/sh
# Usage: find-python.sh MIN_MINOR MAX_MINOR COMMAND...
# Prints the path of the first COMMAND that runs Python 3.MIN_MINOR to 3.MAX_MINOR. Exits with 1 if none does.
probe="import sys; assert (3, $1) <= sys.version_info[:2] <= (3, $2); print(sys.executable)"
shift 2
for command; do
  # A pyenv shim exists for every installed version, but fails unless that version is selected, and fails in
  # this directory if the version in .python-version is not installed. So it is retried with the global
  # selection, and then with the version in its name.
  "$command" -I -c "$probe" && exit
  (cd / && "$command" -I -c "$probe") && exit
  PYENV_VERSION="${command#python}" "$command" -I -c "$probe" && exit
done 2>/dev/null
exit 1
