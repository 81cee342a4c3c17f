from tests.running import port, run_pytest, with_ports


def test_a_port_is_shared_until_it_has_run(tmp_path):
    ports = with_ports("counted:counted", "counted:wrong_in_its_first_call")
    arguments = "--hp-family qwen3 --hp-variant base --hp-mesh tp=2 --hp-check inventory,forward,backward"
    run = run_pytest(arguments, *ports, cwd=tmp_path)

    assert [case["status"] for case in run.where(port=port("counted:counted"))] == ["passed"] * 3
    # For the shard map, for inventory and forward, and for backward.
    assert (tmp_path / "builds").read_text().count("built") == 3
    wrong = run.where(port=port("counted:wrong_in_its_first_call"))
    statuses = {case["check"]: case["status"] for case in wrong}
    assert statuses == {"inventory": "passed", "forward": "failed", "backward": "failed"}
