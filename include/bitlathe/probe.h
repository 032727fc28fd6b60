/* The one function of libbitlathe_probe.so, which needs no other part of bitlathe. */
#pragma once

#include <stddef.h> /* NOLINT(modernize-deprecated-headers): this is C. */

#ifdef __cplusplus
extern "C" {
#endif

/* Writes a line for the CPU, and for each GPU of NVIDIA's or AMD's that has a target. Tabs part its four fields:
 *
 *   cuda:0  cuda:sm_90  sm_90a  NVIDIA H100 80GB HBM3
 *
 * They are the device, its target, its architecture and its model. It follows BITLATHE_TARGET, and makes no context.
 * As snprintf does, it writes at most `size` bytes, the last of them zero, and returns the whole report's length. */
size_t bitlathe_probe(char* report, size_t size);

#ifdef __cplusplus
}
#endif
