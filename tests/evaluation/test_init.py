import subprocess
import sys


def test_import_loads_no_framework_and_no_plotting():
    heavy = "{'jax', 'torch', 'arviz', 'matplotlib', 'sklearn', 'scipy.stats'}"
    code = f"import sys, pp_bounded.evaluation; print(sorted({heavy} & set(sys.modules)))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "[]"
