import multiprocessing

from mentionflow.ml.papers import features


def acquire_parser_lock():
    assert features._parser_lock.acquire(blocking=False)


def test_parser_lock_held_during_fork_is_free_in_child():
    process = multiprocessing.get_context("fork").Process(target=acquire_parser_lock)
    with features._parser_lock:
        process.start()
    process.join()
    assert process.exitcode == 0
