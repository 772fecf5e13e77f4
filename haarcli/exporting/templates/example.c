/* Prints the objects in binary PGM or PPM images of 8 bits. It compiles as C or as C++. */

#include <stdio.h>
#include <stdlib.h>

#include "haar.h"

enum { CAPACITY = 1000 };

/* Returns the next number of a header, after any white space and comments, or 0. */
static int read_number(FILE *file) {
    int number = 0;
    while (fscanf(file, "%9d", &number) == 0 && fgetc(file) == '#') {
        if (fscanf(file, "%*[^\n]") == EOF) break;
    }
    return number;
}

/* Returns grey or BGR pixels, or NULL. */
static uint8_t *read_image(FILE *file, int *width, int *height, int *channels) {
    int type = fgetc(file) == 'P' ? fgetc(file) : EOF;
    *channels = type == '6' ? 3 : 1;
    *width = read_number(file);
    *height = read_number(file);
    if ((type != '5' && type != '6') || read_number(file) != 255 || fgetc(file) == EOF) return NULL;
    if (!haar_get_workspace_size(*width, *height)) return NULL;
    size_t size = (size_t)*width * *height * *channels;
    uint8_t *pixels = (uint8_t *)malloc(size);
    if (!pixels || fread(pixels, 1, size, file) != size) {
        free(pixels);
        return NULL;
    }
    for (size_t index = 0; *channels == 3 && index < size; index += 3) {
        uint8_t red = pixels[index];
        pixels[index] = pixels[index + 2];
        pixels[index + 2] = red;
    }
    return pixels;
}

int main(int argc, char **argv) {
    static haar_detection detections[CAPACITY];
    if (argc < 2) {
        fprintf(stderr, "usage: %s IMAGE.ppm...\n", argv[0]);
        return 2;
    }
    for (int argument = 1; argument < argc; argument++) {
        int width, height, channels;
        FILE *file = fopen(argv[argument], "rb");
        uint8_t *pixels = file ? read_image(file, &width, &height, &channels) : NULL;
        if (file) fclose(file);
        if (!pixels) {
            fprintf(stderr, "%s: cannot be read as a binary PGM or PPM image of 8 bits\n", argv[argument]);
            return 1;
        }
        void *workspace = malloc(haar_get_workspace_size(width, height));
        int32_t count = haar_detect(pixels, width, height, width * channels, channels, workspace, detections, CAPACITY);
        free(workspace);
        free(pixels);
        if (count < 0) {
            fprintf(stderr, "%s: error %d; see haar.h\n", argv[argument], (int)count);
            return 1;
        }
        for (const haar_detection *box = detections; box < detections + count; box++) {
            printf("%s\t%d\t%d\t%d\t%d\t%.1f\t%.4f\t%s\n", argv[argument], (int)box->x, (int)box->y, (int)box->w,
                   (int)box->h, box->angle, box->score, haar_get_label(box->label));
        }
    }
    return 0;
}
