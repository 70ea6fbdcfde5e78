"""Our speed beside that of the Kaggle winner's architecture in PyTorch Geometric."""
