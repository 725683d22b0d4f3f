"""`watch` on the simulated NPU, against the same run on the CPU."""

import nbpkg
from tests.monitoring.jobs import at, codes, train


def test_the_npu_agrees_with_the_cpu_and_a_fault_is_still_found(tmp_path):
    train(tmp_path / "cpu", 40)
    train(tmp_path / "npu", 40, device="npu")
    run = nbpkg.load(tmp_path / "npu")
    assert run.ok and run.meta["device"] == "npu:0", run
    result = nbpkg.compare_runs(tmp_path / "cpu", run)
    assert result.first_difference is None and codes(result) <= {"drift"}, result

    def double(model, _):
        model.head.weight.register_hook(lambda gradient: 2 * gradient)

    train(tmp_path / "wrong", 5, device="npu", each_step=at(3, double))
    first = nbpkg.compare_runs(tmp_path / "cpu", tmp_path / "wrong").first_difference
    assert first.tolist()[:3] == [3, "backward", "head.weight"]
