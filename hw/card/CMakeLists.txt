# The pages are smaller than the RTL's default, as scrubbing one of 16 GiB takes 2^28 cycles.
set(MEMFERRY_CARD_PageBits 20 CACHE STRING "The simulated card's page size, as a power of two")
set(MEMFERRY_CARD_VirtualBits 28 CACHE STRING "The size of its address spaces, likewise")
set(MEMFERRY_CARD_PhysicalBits 28 CACHE STRING "The size of its memory, likewise")
foreach(name PageBits VirtualBits PhysicalBits)
  list(APPEND parameters -G${name}=${MEMFERRY_CARD_${name}})
  list(APPEND definitions MEMFERRY_CARD_${name}=${MEMFERRY_CARD_${name}})
endforeach()
add_verilated_model(card card.f -Werror-USERERROR ${parameters})
add_verilated_model(card_mmu card.f)

add_library(memferry_card_sim SHARED ${only_on_request} sim/simulator.cpp)
target_include_directories(memferry_card_sim PUBLIC include sim)
target_compile_definitions(memferry_card_sim PUBLIC ${definitions})
target_link_libraries(memferry_card_sim PRIVATE verilated_card)
target_compile_options(memferry_card_sim PRIVATE $<$<CONFIG:Release,Sanitize>:-O1>)
set_target_properties(memferry_card_sim PROPERTIES
  CXX_VISIBILITY_PRESET hidden LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
install(TARGETS memferry_card_sim LIBRARY DESTINATION lib COMPONENT sdk)
if(MEMFERRY_PYTHON)
  install(TARGETS memferry_card_sim LIBRARY DESTINATION memferry COMPONENT python)
endif()

add_subdirectory(host)
