"""The steps from accepted windows to detections."""
