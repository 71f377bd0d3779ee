"""The learning detector as the catalogue names it: with what a run may add to it on the hosts."""

import copy

from detector.interface import Deployment, Detector
from detector.learning.feedback import Adapting
from detector.learning.learner import Learner
from detector.learning.online import Online


class DeployableLearner(Learner):
    def deployed(self, deployment: Deployment) -> Detector:
        learner: Learner = copy.copy(self)
        learner.policy_of = {name: n for name, n in self.policy_of.items() if name not in deployment.newcomers}
        learner = Adapting(learner, deployment) if deployment.lag else learner
        return Online(learner) if self.options.online else learner
