from mpicluster.base import timeouts
from mpicluster.hosting import wrapper


def test_a_ranks_wrapper_is_as_patient_as_its_node():
    assert wrapper.SIGNALLED_SECONDS == timeouts.SIGNALLED_SECONDS
