"""The backend for tree views: Haar and LBP features on integral images."""
