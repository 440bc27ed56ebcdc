"""Says when a recipe that starts from pretrained weights has none."""

from trainmark.plan.plan import Plan


def absent_weights(plan: Plan) -> str | None:
    """The cause and the fix, if `--data` is at hand and neither it nor `--weights` has them."""
    is_at_hand = plan.data is not None and plan.data.exists()
    if not (is_at_hand and needs_starting_weights(plan)) or plan.starting_weights:
        return None
    if hub_name := plan.recipe.get_hub_weights():
        return (
            f"The starting weights are absent: {plan.data} has no {usual_place(plan)}, so each "
            f"node must get {hub_name} from the Hugging Face hub or its cache. Where nodes have no "
            "network, download it elsewhere and name its folder with --weights."
        )
    return (
        f"The starting weights are absent: {plan.data} has no {usual_place(plan)}, and from random "
        f"weights the target is out of reach. `trainmark data fetch {plan.benchmark.name}` gets "
        "them, and --weights names them elsewhere. To train from random weights, add "
        "--set pretrained=false."
    )


def needs_starting_weights(plan: Plan) -> bool:
    recipe, options = plan.recipe, plan.options
    has_checkpoint = options.resume or recipe.engine.start_from
    is_rehearsal = options.quick or recipe.engine.synthetic_samples
    if has_checkpoint or is_rehearsal or not recipe.starts_from_pretrained():
        return False
    is_official_model = recipe.model == plan.benchmark.recipe(quick=False).model
    return is_official_model or recipe.get_hub_weights() is not None


def is_refused_without_weights(plan: Plan) -> bool:
    """A run is, if it would train its whole schedule towards the official target."""
    if plan.recipe.get_hub_weights():
        return False
    has_official_target = plan.recipe.targets == plan.benchmark.recipe(quick=False).targets
    return has_official_target and not plan.options.max_steps


def usual_place(plan: Plan) -> str:
    """The name under which a run first looks for them in `--data`."""
    return plan.benchmark.manifest.starting_weights[0].replace("{model}", plan.recipe.model)
