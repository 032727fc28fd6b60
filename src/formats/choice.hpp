#pragma once

#include <string>
#include <vector>

namespace bitlathe::formats {

// Which of a model's linear modules to quantize, by shell patterns for their names or for what follows a dot in them.
// With no `only` it is all but the embeddings, the output layer and the routers. A pattern must match something.
std::vector<std::string> chosen_modules(std::vector<std::string> modules, const std::vector<std::string>& only,
                                        const std::vector<std::string>& skip);

}  // namespace bitlathe::formats
