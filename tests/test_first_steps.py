def test_push_run_and_logs_work_together(world):
    world.write({"hello.sh": 'echo "hello from rank $SPIN_NODE_RANK of $SPIN_NNODES"\n'})
    assert world.json("push")["changed"] == 1
    expected = ["[node0] hello from rank 0 of 2", "[node1] hello from rank 1 of 2"]
    assert sorted(world.spin("run", "--all", "--", "sh", "hello.sh").stdout.splitlines()) == expected
    assert sorted(world.spin("logs", "--follow").stdout.splitlines()) == expected
