// Calls a kernel from a SYCL program:
//
//   bitlathe compile examples/custom_instruction.py --target sycl -D distances.aligned=False -o hamming.hpp
//   icpx -fsycl -fno-fast-math -I. examples/sycl/main.cpp
#include <algorithm>
#include <iostream>
#include <sycl/usm.hpp>

#include "hamming.hpp"

int main() {
  sycl::queue queue;
  int* vectors = sycl::malloc_shared<int>(12, queue);
  int* distances = sycl::malloc_shared<int>(3, queue);
  for (int i = 0; i < 12; ++i) vectors[i] = (1 << i / 4) - 1;

  // Each tensor is a pointer, its extents and its strides. The last argument is for assertions inside the grid.
  hamming_kernel(queue, vectors, 3, 4, 4, 1, vectors, 4, 1, distances, 3, 1, nullptr).wait();
  std::cout << distances[0] << ' ' << distances[1] << ' ' << distances[2] << '\n';
  try {
    hamming_kernel(queue, vectors, 3, 4, 4, 1, vectors, 4, 1, distances, 2, 1, nullptr);
  } catch (const std::invalid_argument& error) {
    std::cout << "refused: " << error.what() << '\n';
  }
}
