"""The whiten-colour bootstrap as one batch, against loops over its 200 replicates.

50 simulated stereo matches. All give the same replicates. Times are the best of several runs, in CPU seconds
on one thread.
"""

import time
import timeit
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.timing import show_ratio
from reid_lightning.tracking import Matches, RigidMotion, bootstrap, fit_heiv
from tests.reference.heiv import looped_bootstrap, plain_heiv, setup


def _our_fit(u: np.ndarray, v: np.ndarray, cu: np.ndarray, cv: np.ndarray, _: np.ndarray) -> RigidMotion:
    return fit_heiv(Matches(u, v, cu, cv)).motion


def main() -> None:
    threadpool_limits(1)
    fit = fit_heiv(setup("stereo").draw(np.random.default_rng(0)))
    best_s = partial(timeit.repeat, timer=time.process_time, number=1)
    ours_s = min(best_s(partial(bootstrap, fit, 0), repeat=20))
    for name, refit in (("a loop of NumPy fits", plain_heiv), ("a loop over fit_heiv", _our_fit)):

        def loop(refit=refit) -> np.ndarray:
            return looped_bootstrap(fit.matches, fit.motion, np.random.default_rng(0), refit=refit)

        np.testing.assert_allclose(bootstrap(fit, 0).errors, loop(), atol=1e-6)
        show_ratio("Bootstrap of 200 replicates", ours_s, min(best_s(loop, repeat=5)), name, 10)


if __name__ == "__main__":
    main()
