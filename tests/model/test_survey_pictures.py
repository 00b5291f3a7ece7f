"""A few types of the survey of pictures, each of which takes them in a way of its own."""

from unittest import mock

import pytest
from transformers import LlavaNextModel

from framework.data.tokenize.pictures import PictureProcessor
from framework.errors import UserError
from tests.model.survey_pictures import verdict

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # in GLM-4V's processor


@pytest.mark.slow
def test_a_tree_with_pictures_is_the_stock_classes():
    assert verdict("llava_onevision") == ("exact", "one picture in a text")


def test_a_second_picture_is_refused_where_it_would_change_the_first():
    stock = PictureProcessor.inputs
    twice = mock.patch.object(PictureProcessor, "inputs", lambda self, ids, own: stock(self, [*ids, *ids], own * 2))
    with twice, pytest.raises(UserError, match="otherwise beside another"):
        verdict("llava_onevision")


def test_a_processor_that_changes_the_text_is_refused():
    with pytest.raises(UserError, match="changes the text around a picture"):
        verdict("idefics2")


def test_a_tower_that_reads_the_texts_embeddings_is_refused():
    stock = LlavaNextModel.pack_image_features

    def reading(model, features, sizes, **keywords):
        keywords["image_newline"] = model.get_input_embeddings()(sizes.new_ones(()))
        return stock(model, features, sizes, **keywords)

    with (
        mock.patch.object(LlavaNextModel, "pack_image_features", reading),
        pytest.raises(UserError, match="embeddings"),
    ):
        verdict("llava_next")
