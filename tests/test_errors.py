import pickle

import pytest

from tests.support import build
from trainloop import Interrupted, UsageError


def test_a_refusal_reaches_another_process_whole():
    trainer = build()
    trainer.ticket = iter(range(9))
    with pytest.raises(UsageError, match="trainer.ticket") as raised:
        trainer.fit()
    raised.value.add_note("in trial 3")
    sent = pickle.loads(pickle.dumps(raised.value))
    assert (type(sent), str(sent), sent.__notes__) == (
        raised.type,
        str(raised.value),
        ["in trial 3"],
    )


def test_an_interruption_keeps_its_exit_status():
    assert pickle.loads(pickle.dumps(Interrupted(75))).code == 75
