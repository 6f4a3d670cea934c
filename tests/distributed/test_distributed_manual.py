"""The examples of docs/distributed.md, on the default process group."""

from manual import run_examples


def follow_the_page(group):
    run_examples("docs/distributed.md", "cpu")
    return group.size()


def test_the_examples_run_on_every_rank(pool):
    assert pool.run(8, follow_the_page) == [8] * 8
