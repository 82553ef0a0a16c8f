import json
import subprocess
import sys

from thinkomni.cli import main
from thinkomni.edge.backends import cuda_device, cuda_int4
from thinkomni.workflows import doctor


def test_doctor_prints_runtime_provider_and_all_profiles(capsys):
    assert main(["doctor"]) == 0
    stdout = capsys.readouterr().out
    assert "CPUExecutionProvider" in stdout
    assert all(f"\n{name} " in stdout for name in doctor.PROFILES)


def test_doctor_prints_install_hints_without_torch_or_onnx_runtime():
    script = (
        "import sys; sys.modules.update(torch=None, onnxruntime=None);"
        "from thinkomni.cli import main; sys.exit(main(['doctor', '--json']))"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    checks = {check["name"]: check for check in json.loads(process.stdout)["checks"]}
    assert process.returncode == 1
    for name, extra in (("ONNX Runtime", "cpu"), ("CUDA Thinker", "gpu"), ("CUDA encoders", "gpu")):
        assert not checks[name]["works"] and f'pip install "thinkomni[{extra}]"' in checks[name]["detail"]
    assert "uninstall onnxruntime, then" in checks["CUDA Thinker"]["detail"]


def test_diagnostics_fail_when_both_runtime_packages_are_installed(monkeypatch):
    monkeypatch.setattr(doctor, "is_installed", lambda package: True)
    diagnosis = doctor.run_diagnostics()
    assert not diagnosis.can_screen and "overwrite each other" in doctor.format_diagnosis(diagnosis)


def test_diagnostics_fit_only_small_profiles_on_4_gib_gpu(monkeypatch):
    monkeypatch.setattr(
        cuda_device, "require_cuda_device", lambda: cuda_device.CudaDeviceInfo("Test GPU", (8, 6), 4 << 30)
    )
    monkeypatch.setattr(cuda_device, "require_provider", lambda: None)
    monkeypatch.setattr(cuda_int4, "select_matrix_class", lambda device: cuda_int4.TritonInt4Matrix)
    diagnosis = doctor.run_diagnostics()
    assert [fit.profile for fit in diagnosis.profiles if "cuda" in fit.bundle_fits] == ["compact", "paper-3b"]
    assert "compute capability 8.6" in doctor.format_diagnosis(diagnosis)


def test_diagnostics_list_only_the_requirements_of_this_platform(monkeypatch):
    monkeypatch.setattr(doctor, "is_installed", lambda package: False)
    detail = next(check.detail for check in doctor.run_diagnostics().checks if check.name == "extra gpu")
    assert "onnxruntime-gpu" in detail and ("triton-windows" in detail) == (sys.platform == "win32")
