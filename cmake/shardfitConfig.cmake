# find_package(shardfit) defines shardfit::shardfit, and a target for each of its folders, such as shardfit::tokenizer.
# They are static libraries, so what they link must be installed too.
include("${CMAKE_CURRENT_LIST_DIR}/Dependencies.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/shardfitTargets.cmake")
