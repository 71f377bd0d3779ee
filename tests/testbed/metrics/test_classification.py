import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, roc_auc_score

from testbed.metrics.classification import pr_auc, roc_auc

SCORES = st.sampled_from([0.0, 1.0, np.nan]) | st.floats(-1e6, 1e6, width=32)  # with ties


@pytest.mark.parametrize(("ours", "reference"), [(roc_auc, roc_auc_score), (pr_auc, average_precision_score)])
@given(st.lists(st.tuples(SCORES, st.booleans()), min_size=1))
def test_areas_equal_scikit_learns_with_missing_scores_lowest(ours, reference, rows):
    scores, attacked = (np.array([column]) for column in zip(*rows, strict=True))
    if attacked.all() or not attacked.any():
        assert ours(scores, attacked) is None
    else:
        expected = reference(attacked[0], np.where(np.isnan(scores[0]), -1e7, scores[0]))
        assert ours(scores, attacked) == pytest.approx(expected, abs=1e-12)
