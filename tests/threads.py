"""A real server and its clients in one process, as threads that talk over loopback."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import fedplat
from fedplat.api.join import emulated_fleet
from fedplat.api.keys import credentials_for
from fedplat.api.simulate import passed_layers
from fedplat.config.load import Layer, resolve
from fedplat.deployment.site import SiteConfig
from fedplat.flower.node.client import ClientHandler
from fedplat.flower.node.loop import run_node
from fedplat.runner.site import open_site
from tests.processes import status_of, until

_NUMBERS = itertools.count()
SMALL = {
    "rounds": 3,
    "data": {"clients": 2},
    "model": {"kind": "linear"},
    "engine": {"device": "cpu"},
    "output": {"report": False},
    "deploy": {"wait_s": 60},
}


def site_of(stack, number, overrides=None, model=None, data=None, emulate=None, state=None):
    experiment = resolve([Layer.of(SMALL), *passed_layers(overrides, model)[0]])
    if experiment.strategy.secure.is_on and not experiment.deploy.roster:
        Path("roster").write_text("\n".join(fedplat.make_identity(f"identity-{n}") for n in range(8)))
        own = experiment.deploy.model_copy(update={"identity": f"identity-{number}", "roster": "roster"})
        experiment = experiment.model_copy(update={"deploy": own})
    fleet, state = emulated_fleet(experiment, emulate), Path(state or f"state-{number}")
    config = SiteConfig(number=number, state=state, data=data, model=model, emulated=fleet)
    return ClientHandler(stack.enter_context(open_site(experiment, config)))


def deploy(overrides=None, *, own=None, alter=None, emulate=None, run_node=run_node, **arguments):
    """`own` has each client's own data. `alter` is given the clients' sites before they connect."""
    out = Path(arguments.pop("out", f"deployed-{next(_NUMBERS)}"))
    count = len(own) if own else resolve([Layer.of(SMALL), Layer.of(overrides or {})]).data.clients
    with ExitStack() as stack, ThreadPoolExecutor(count + 1) as pool:
        # Building a model touches torch's globals, so it is not done in threads.
        sites = [
            site_of(stack, n, overrides, arguments.get("model"), own[n] if own else None, emulate) for n in range(count)
        ]
        if alter:
            alter(sites)
        server = pool.submit(fedplat.serve, SMALL, overrides=overrides, out=out, listen="0", **arguments)
        found = until(lambda: server.done() or status_of(out))
        clients = [
            pool.submit(run_node, site, credentials_for(found["address"], None, False, site.client), 2.0)
            for site in (sites if found is not True else [])
        ]
        run = server.result()
        for client in clients:
            client.result()
        return run
