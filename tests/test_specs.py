from ddim_ext import GeneralizedDDIMScheduler, ProbabilityFlowScheduler
from ddim_ext.specs import named_scheduler


def test_a_schedulers_name_outweighs_the_saved_options():
    saved = GeneralizedDDIMScheduler(sigma_hat=True).config
    assert [(c.eta, c.sigma_hat) for c in (named_scheduler(n, saved).config for n in ("ddim", "ddpm"))] == [
        (0, False),
        (1, False),
    ]
    assert named_scheduler("ode", ProbabilityFlowScheduler(solver="heun").config).config.solver == "multistep"
