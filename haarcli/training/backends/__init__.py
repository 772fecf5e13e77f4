"""AdaBoost, and the weak learners of each feature type: Haar, LBP and ferns."""
