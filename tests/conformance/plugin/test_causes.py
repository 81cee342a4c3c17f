from conformance.report.causes import causes_of


def failed(mesh, check, where="mlp", variant="base", kind="value", message=""):
    finding = {"kind": kind, "where": where, "variant": variant, "message": message}
    model = {"port": "mine", "family": "qwen3", "variant": variant, "mesh": mesh, "check": check}
    return {"id": f"{variant}-{mesh}-{check}", **model, "finding": finding}


def grouped(*records):
    return sorted([case["id"] for case in cause.cases] for cause in causes_of(records))


def test_later_checks_and_larger_meshes_join_the_first_wrong_value():
    found = grouped(failed("tp=2", "step", "norm"), failed("tp=4", "forward"), failed("tp=2", "forward"))
    assert found == [["base-tp=2-forward", "base-tp=4-forward", "base-tp=2-step"]]


def test_other_axes_conditions_and_exceptions_are_other_causes():
    records = [
        failed("tp=2", "forward"),
        failed("cp=2", "forward"),
        failed("tp=2", "forward", variant="vocab_size"),
        failed("tp=2", "step", kind="crash", message="KeyError"),
        failed("tp=2", "generation", kind="crash", message="IndexError"),
    ]
    assert grouped(*records) == sorted([record["id"]] for record in records)
