"""A detector made for the four attacks of defend.yaml, so that rules can be told which one is on."""


class Symptoms:
    """It reads what the learned policy does. Only a run with a response has suspects, so give it the threshold 0."""

    def score(self, window, peers):
        suspects, self.symptom = window.suspects, ""
        if window.time < 10:  # nothing is usual yet
            return 0.0
        if window["udp"] > 3:
            self.symptom = "datagrams"
        elif suspects.source_count > 20 and suspects.source_usual < 3:
            self.symptom = "stranger"
        elif suspects.class_count > max(8, suspects.source_count / 4) and suspects.least == 104:
            self.symptom = "repeated"  # the class of `bare_download`
        elif window["unfinished"] > 40:
            self.symptom = "held"
        return float(bool(self.symptom))

    def explain(self):
        return self.symptom
