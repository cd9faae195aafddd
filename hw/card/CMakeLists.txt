# The geometry is that of sim/simulator.hpp.
add_verilated_model(card card.f -GPageBits=20 -GVirtualBits=28 -GPhysicalBits=28)
add_verilated_model(card_mmu card.f)

add_library(memferry_card_sim SHARED ${only_on_request} sim/simulator.cpp)
target_include_directories(memferry_card_sim PUBLIC include sim)
target_link_libraries(memferry_card_sim PRIVATE verilated_card)
target_compile_options(memferry_card_sim PRIVATE $<$<CONFIG:Release>:-O1>)
set_target_properties(memferry_card_sim PROPERTIES
  CXX_VISIBILITY_PRESET hidden LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
install(TARGETS memferry_card_sim LIBRARY DESTINATION lib COMPONENT sdk)
if(MEMFERRY_PYTHON)
  install(TARGETS memferry_card_sim LIBRARY DESTINATION memferry COMPONENT python)
endif()
add_subdirectory(host)
