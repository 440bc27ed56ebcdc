"""Has one of a launcher's processes look up the user's model for all of them."""

from trainmark.launch.job import meet
from trainmark.plan.benchmarks import Benchmark
from trainmark.plan.options import Options
from trainmark.plan.own_model import FoundModel, lacks_lookup, look_up, with_found_model


def looked_up_by_first(benchmark: Benchmark, options: Options) -> Options:
    """Return `options` with their model looked up. All processes must call this alike."""
    if not lacks_lookup(benchmark, options):
        return options

    def find() -> str:
        return look_up(benchmark, options).model_dump_json()

    meeting = meet()
    found = meeting.from_first(find) if meeting else find()
    return with_found_model(options, FoundModel.model_validate_json(found))
