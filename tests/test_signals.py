import signal

import pytest

from crl_lightning import signals
from crl_lightning.signals import Stopped, stopping


def test_a_signal_ends_the_work_whatever_error_it_becomes():
    with pytest.raises(Stopped) as stop, stopping():
        try:
            signal.raise_signal(signal.SIGTERM)
        except BaseException as error:
            raise ImportError from error
    assert (stop.value.code, signals.received()) == (143, 0)


def test_only_a_second_ctrl_c_that_is_no_echo_does_not_wait(monkeypatch):
    before, waited = signal.signal(signal.SIGINT, signal.default_int_handler), []
    with pytest.raises(Stopped) as stop, stopping(deferred=True):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        monkeypatch.setattr(signals, "_ECHO_SECONDS", 0)
        signal.raise_signal(signal.SIGTERM)
        waited.append(signals.received())
        signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, before)
    assert (waited, stop.value.code) == ([signal.SIGINT], 130)


def test_under_nohup_a_hangup_stays_ignored():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with stopping(deferred=True):
        signal.raise_signal(signal.SIGHUP)
        heard = signals.received()
    signal.signal(signal.SIGHUP, before)
    assert heard == 0
