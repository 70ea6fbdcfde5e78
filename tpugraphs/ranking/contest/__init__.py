"""The whole Kaggle contest as one job: training on all collections, judging, and submitting."""
