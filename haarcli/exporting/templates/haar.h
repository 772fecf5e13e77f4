/* An object detector, with its model and options compiled in. */

#ifndef HAAR_H
#define HAAR_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define HAAR_LABEL_COUNT $label_count

/* A null pointer, an unsupported size or channel count, a stride below width * channels, or a negative capacity. */
#define HAAR_ERROR_INVALID_ARGUMENT (-1)
/* The model accepts more windows in this image than the workspace holds. */
#define HAAR_ERROR_TOO_MANY_WINDOWS (-2)
/* The scale factor is too close to 1 for an image of this size. */
#define HAAR_ERROR_TOO_MANY_SCALES (-3)
/* The x86-64 processor lacks AVX2. */
#define HAAR_ERROR_UNSUPPORTED_PROCESSOR (-4)

typedef struct {
    int32_t x, y, w, h; /* pixels, before rotation */
    float angle;        /* degrees about the box's centre, counter-clockwise on screen */
    float score;        /* higher is more likely a true positive */
    int32_t label;      /* from 0 to HAAR_LABEL_COUNT - 1 */
} haar_detection;

/* Returns the bytes of workspace for images of up to width * height pixels, or 0 for an unsupported size. */
size_t haar_get_workspace_size(int32_t width, int32_t height);

/*
 * Writes the detections in an image, best first, and returns their count or a negative error code.
 * If there are more than `capacity`, it writes and counts only the best `capacity`.
 *
 * `stride` is the bytes from one row to the next. `channels` is 1 for grey, 3 for BGR or 4 for BGRA.
 * `workspace` needs no alignment or initial content. Nothing is allocated, and threads with separate
 * workspaces may call this at the same time.
 */
int32_t haar_detect(const uint8_t *pixels, int32_t width, int32_t height, int32_t stride, int32_t channels,
                    void *workspace, haar_detection *detections, int32_t capacity);

/* Returns the class name in UTF-8, or NULL if there is no such label. */
const char *haar_get_label(int32_t label);

#ifdef __cplusplus
}
#endif

#endif
