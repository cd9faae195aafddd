# The two machines that the simulated card is plugged into: this process, and a QEMU guest.
add_library(running_card OBJECT running_card.cpp)
target_include_directories(running_card PUBLIC . ../driver ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(running_card PUBLIC memferry memferry_card_sim)
set_target_properties(running_card PROPERTIES POSITION_INDEPENDENT_CODE ON)

file(GLOB driver CONFIGURE_DEPENDS ../driver/*.c)
list(FILTER driver EXCLUDE REGEX "/linux.c$|mod.c$")
set_source_files_properties(${driver} PROPERTIES LANGUAGE CXX)
add_library(card_driver OBJECT ${driver})
target_include_directories(card_driver PUBLIC . ../driver ../include ${PROJECT_SOURCE_DIR}/include)
set_target_properties(card_driver PROPERTIES POSITION_INDEPENDENT_CODE ON UNITY_BUILD_BATCH_SIZE 0)

add_library(memferry_card_in_process MODULE in_process.cpp)
target_link_libraries(memferry_card_in_process PRIVATE card_driver running_card)
set_target_properties(memferry_card_in_process PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} INSTALL_RPATH $ORIGIN)
install(TARGETS memferry_card_in_process LIBRARY DESTINATION lib COMPONENT sdk)
if(MEMFERRY_PYTHON)
  install(TARGETS memferry_card_in_process LIBRARY DESTINATION memferry COMPONENT python)
endif()

if(MEMFERRY_TESTS)
  add_executable(qemu_card ${only_on_request} qemu_card.cpp)
  target_link_libraries(qemu_card PRIVATE running_card)
  set_target_properties(qemu_card PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endif()
