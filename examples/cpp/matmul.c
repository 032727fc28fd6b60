#include <bitlathe/bitlathe.h>
#include <stdio.h>

int main(void) {
  float a[8 * 128], x[128], y[8];
  for (int i = 0; i < 8 * 128; ++i) a[i] = -0.5F, x[i % 128] = 1;
  const int64_t shape[] = {8, 128};
  const bl_array matrix = {.data = a, .dtype = BL_FLOAT32, .rank = 2, .shape = shape};
  const bl_array input = {.data = x, .dtype = BL_FLOAT32, .rank = 1, .shape = shape + 1};
  const bl_array output = {.data = y, .dtype = BL_FLOAT32, .rank = 1, .shape = shape};

  bl_weight* w = NULL;
  if (bl_quantize(&matrix, "int4", 32, &w) != 0 || bl_matmul(&input, w, NULL, &output, NULL, NULL) != 0) {
    fprintf(stderr, "%s\n", bl_last_error());
    return 1;
  }
  printf("y[0] = %g\n", y[0]);
  bl_weight_free(w);
}
