"""What a pod is told when the handshake with Volcano runs out of time."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from devwarden.workers.gpu.volcano.cards import Refusal
from devwarden.workers.gpu.volcano.delegate import VolcanoDelegate
from devwarden.workers.kube.apiserver import ApiTrouble


@pytest.mark.parametrize(("said", "cause"), [(["forbidden"], "forbidden"), ([], "does not answer")])
def test_a_request_that_is_cut_short_does_not_hide_what_the_server_has_said(said, cause):
    answers = iter(said)

    async def request():
        for text in answers:
            raise ApiTrouble(text, 403)
        await asyncio.Future()

    delegate = SimpleNamespace(api="the API server")
    with pytest.raises(Refusal, match=cause):
        asyncio.run(VolcanoDelegate._retry(delegate, request, time.monotonic() + 2))
