import subprocess
import sys


def test_import_loads_no_framework_and_no_plotting():
    heavy = "{'jax', 'torch', 'arviz', 'matplotlib', 'sklearn', 'scipy.stats'}"
    use = "import sys, pp_bounded.evaluation as ev; ev.hdr, ev.compare_priors, ev.ood_auc"
    code = f"{use}; print(sorted({heavy} & set(sys.modules)))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "[]"
