"""The baseline for video: copy from the nearest frame under homographies that OpenCV estimates."""

import cv2
import numpy as np


def estimate_homography(gray: np.ndarray, holes: np.ndarray, index: int) -> np.ndarray:
    """From frame `index` to the next: corners outside the holes, Lucas-Kanade and RANSAC."""
    excluded = cv2.dilate((holes[index] | holes[index + 1]).astype(np.uint8), np.ones((25, 25)))
    corners = cv2.goodFeaturesToTrack(gray[index], 1000, 0.005, 7, mask=1 - excluded)
    if corners is None:
        return np.eye(3)
    tracked, status, _ = cv2.calcOpticalFlowPyrLK(gray[index], gray[index + 1], corners, None)
    found = status.ravel() > 0
    if found.sum() < 8:
        return np.eye(3)
    homography, _ = cv2.findHomography(corners[found], tracked[found], cv2.RANSAC, 1)
    return np.eye(3) if homography is None else homography


def fill_by_homography(frames: np.ndarray, holes: np.ndarray) -> np.ndarray:
    """Fill `frames` (T,H,W,3) uint8. What no frame shows is left to Telea's method."""
    gray = np.stack([cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in frames])
    from_first = [np.eye(3)]
    for index in range(len(frames) - 1):
        from_first.append(estimate_homography(gray, holes, index) @ from_first[-1])
    usable = [1 - cv2.dilate(hole.astype(np.uint8), np.ones((5, 5))) for hole in holes]
    fills, size = frames.copy(), gray.shape[:0:-1]
    for target, fill in enumerate(fills):
        missing = holes[target].copy()
        for source in sorted(range(len(frames)), key=lambda index: abs(index - target))[1:]:
            if not missing.any():
                break
            matrix = from_first[target] @ np.linalg.inv(from_first[source])
            visible = cv2.warpPerspective(usable[source], matrix, size, flags=cv2.INTER_NEAREST)
            if (copied := missing & (visible > 0)).any():
                warped = cv2.warpPerspective(frames[source], matrix, size, flags=cv2.INTER_CUBIC)
                fill[copied] = warped[copied]
                missing &= ~copied
        if missing.any():
            fill[:] = cv2.inpaint(fill, missing.astype(np.uint8), 3, cv2.INPAINT_TELEA)
    return fills
