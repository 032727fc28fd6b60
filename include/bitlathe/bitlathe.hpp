#pragma once

#include "bitlathe/array.hpp"       // IWYU pragma: export
#include "bitlathe/bundle.hpp"      // IWYU pragma: export
#include "bitlathe/checkpoint.hpp"  // IWYU pragma: export
#include "bitlathe/commands.hpp"    // IWYU pragma: export
#include "bitlathe/embedding.hpp"   // IWYU pragma: export
#include "bitlathe/error.hpp"       // IWYU pragma: export
#include "bitlathe/experts.hpp"     // IWYU pragma: export
#include "bitlathe/kernel.hpp"      // IWYU pragma: export
#include "bitlathe/llm.hpp"         // IWYU pragma: export
#include "bitlathe/matmul.hpp"      // IWYU pragma: export
#include "bitlathe/model.hpp"       // IWYU pragma: export
#include "bitlathe/weight.hpp"      // IWYU pragma: export
