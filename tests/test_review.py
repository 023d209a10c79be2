"""The review page, tested in Chromium and Firefox."""

import os
import shutil

import numpy as np
import pytest
from conftest import FORMAT_1_DIRECTORY, INJECTION_STRING
from review_helpers import is_annotated, list_video_events, load_annotations
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.ui import WebDriverWait

from twoview.core.errors import TwoviewError
from twoview.outputs.prediction import Prediction
from twoview.outputs.results import ClassScore, ClipLabel, Segment, Timeline
from twoview.reports.summary import create_run_report
from twoview.training.run import open_run
from twoview.video.writing import write_video


@pytest.fixture
def prediction(tmp_path):
    path = tmp_path / "<b>match & more.mp4"
    write_video(
        path,
        (np.full((48, 64, 3), i, np.uint8) for i in range(250)),
    )
    curves = {"attention": np.linspace(0, 1, 10), "uncertainty": np.zeros(10)}
    segment = Segment(INJECTION_STRING, 2.0, 4.0, score=0.9, uncertainty=0.1)
    return Prediction([Timeline(path, 10.0, [segment], np.arange(10) + 0.5, curves)])


def test_prediction_save_does_not_overwrite_existing_subtitles(prediction, tmp_path):
    subtitle_path = tmp_path / "<b>match & more.vtt"
    subtitle_path.write_text("existing")
    with pytest.raises(TwoviewError, match="exist"):
        prediction.save(tmp_path)
    assert subtitle_path.read_text() == "existing"


def start_chromium(download_directory):
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("chromium and chromedriver are not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = [
        "headless",
        "disable-gpu",
        "disable-background-networking",
        "disable-component-update",
        "no-first-run",
    ]
    for flag in flags + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    preferences = {
        "download.default_directory": str(download_directory),
        "profile.default_content_setting_values.automatic_downloads": 1,
    }
    options.add_experimental_option("prefs", preferences)
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))


def start_firefox(download_directory):
    binary_path = shutil.which("firefox-esr") or shutil.which("firefox")
    if not (binary_path and shutil.which("geckodriver")):
        pytest.skip("firefox and geckodriver are not installed")
    options = webdriver.FirefoxOptions()
    options.binary_location = binary_path
    options.add_argument("-headless")
    options.set_preference("browser.download.folderList", 2)
    options.set_preference("browser.download.dir", str(download_directory))
    options.set_preference("browser.download.alwaysOpenPanel", False)
    options.set_preference("security.fileuri.strict_origin_policy", True)  # as for a user
    return webdriver.Firefox(options, webdriver.FirefoxService(shutil.which("geckodriver")))


@pytest.fixture(scope="module", params=[start_chromium, start_firefox], ids=["chromium", "firefox"])
def driver(request, tmp_path_factory):
    download_directory = tmp_path_factory.mktemp("downloads")
    with request.param(download_directory) as driver:
        driver.download_directory = download_directory
        driver.set_window_size(1000, 1000)
        yield driver


@pytest.fixture
def browser(driver, tmp_path):
    yield driver
    (tmp_path / "blank.html").touch()  # in Chromium, all local files share one storage
    driver.get((tmp_path / "blank.html").as_uri())
    driver.execute_script("localStorage.clear()")


def run_script(browser, script, *arguments):
    """Run `script` in the page's scope. Firefox hides its `const` names from `execute_script`."""
    wrapper = "return window.eval(`(function () {${arguments[0]}})`)(...arguments[1])"
    return browser.execute_script(wrapper, script, arguments)


@pytest.mark.parametrize("inline", [False, True])
def test_review_page_plays_and_seeks(prediction, tmp_path, browser, inline):
    [page] = [path for path in prediction.save(tmp_path / "out") if path.suffix == ".html"]
    if inline:
        page.write_text(prediction._repr_html_(), encoding="utf-8")
    prediction.results[0].video.unlink()
    browser.get(page.as_uri())
    if inline:
        browser.switch_to.frame(0)

    def get_video_property(name):
        return run_script(browser, f"return document.querySelector('video').{name}")

    WebDriverWait(browser, 20).until(lambda _: get_video_property("readyState") >= 2)
    assert get_video_property("duration") == pytest.approx(10, abs=0.1)
    browser.find_element("id", "timeline").click()
    assert get_video_property("currentTime") == pytest.approx(5, abs=0.1)
    browser.find_element("css selector", "td button").click()
    assert 1 <= get_video_property("currentTime") < 4
    assert browser.find_element("tag name", "td").text == INJECTION_STRING
    assert not browser.find_elements("css selector", "img, b")


def press_keys(browser, *keys):
    ActionChains(browser).send_keys(*keys).perform()


def pause_video(browser, seconds):
    run_script(browser, "video.pause(); seek(arguments[0])", seconds)


def open_page(browser, page):
    browser.get(page.as_uri())
    WebDriverWait(browser, 20).until(lambda _: run_script(browser, "return video.readyState") >= 2)


def open_in_narrow_frame(browser, page, width):
    frame_path = page.with_name("frame.html")
    frame_path.write_text(f'<iframe src="{page.name}" width="{width}" height="800"></iframe>')
    browser.get(frame_path.as_uri())
    browser.switch_to.frame(0)


def download_annotations(browser, data_directory):
    """Download the annotation table, move it into `data_directory`, and load that directory."""
    press_keys(browser, "d")
    directory = browser.download_directory
    [table_path] = WebDriverWait(browser, 20).until(
        lambda _: [path for path in directory.glob("*.csv") if b'"saved"' in path.read_bytes()]
    )
    table_path.rename(data_directory / f"{len(list(data_directory.iterdir()))} {table_path.name}")
    return load_annotations(data_directory)


@pytest.fixture
def video_path(tmp_path):
    path = tmp_path / "data/day #1/50% a.mp4"
    write_video(path, [np.zeros((48, 64, 3), np.uint8)] * 300, fps=5)
    return path


def test_keyboard_review_persists_across_reload_and_loads_as_annotations(
    video_path, tmp_path, browser
):
    detections = [
        ("fall", 5, 7, 0.9),
        ("fall", 15, 17, 0.3),
        ("fall", 25, 27, 0.5),
        ("fall", 35, 37, 0.6),
        ("fall", 45, 47, 0.95),
    ]
    timeline = Timeline(video_path, 60, [Segment(*values, 0.1) for values in detections])
    Prediction([timeline], known_classes=["fall", "=sit; down"]).save(tmp_path / "out")
    page = tmp_path / "out/50% a.html"
    assert "octet-stream" not in page.read_text(encoding="utf-8")  # no embedded video
    open_page(browser, page)

    assert "0:15.0" in browser.find_element("id", "current").text  # the lowest score
    press_keys(browser, "r", "2", "j")
    pause_video(browser, 38)
    press_keys(browser, Keys.ARROW_RIGHT, "e", "a", "r", "u", "a")
    pause_video(browser, 55)
    press_keys(browser, "m", "l", INJECTION_STRING, Keys.ENTER)
    open_page(browser, page)

    annotations = download_annotations(browser, tmp_path / "data")
    assert annotations.segments[["label", "start", "end"]].to_numpy().tolist() == [
        [INJECTION_STRING, 55, 56],
        ["=sit; down", 25, 27],
        ["fall", 5, 7],
        ["fall", 35, 38.2],
    ]
    [ignored_ranges] = annotations.ignored_ranges.values()
    is_ignored = [
        ((ignored_ranges[:, 0] < time) & (time < ignored_ranges[:, 1])).any()
        for time in (16, 46, 58)
    ]
    assert is_ignored == [False, True, True]

    # Undo the added event; the newer table overrides the older one.
    press_keys(browser, "u", "u", "w")
    annotations = download_annotations(browser, tmp_path / "data")
    assert annotations.classes == ["=sit; down", "fall"]
    assert [values.tolist() for values in annotations.ignored_ranges.values()] == [
        [[45, 47], [60, np.inf]]
    ]
    assert not browser.find_elements("css selector", "img")
    if browser.name == "chrome":
        assert not [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"]


def test_review_page_records_only_played_ranges_as_annotated(video_path, tmp_path, browser):
    Prediction([Timeline(video_path, 60, [], suggested=[(40, 50)])], known_classes=["fall"]).save(
        tmp_path / "out"
    )
    open_page(browser, tmp_path / "out/50% a.html")
    for start in (10, 20):
        pause_video(browser, start)
        press_keys(browser, " ")
        WebDriverWait(browser, 10, 0.05).until(
            lambda _, s=start: run_script(browser, "return getTime()") > s + 1
        )
    press_keys(browser, " ", "a")
    [ignored_ranges] = download_annotations(browser, tmp_path / "data").ignored_ranges.values()
    assert ignored_ranges.ravel()[1:-1].tolist() == pytest.approx([10, 12, 20, 22, 40, 50], abs=2)


def test_index_page_opens_a_clip_for_relabeling(tmp_path, browser):
    paths = [tmp_path / "data" / name for name in ("sit/index.mp4", "wave/b.mp4")]
    for path in paths:
        write_video(path, [np.zeros((48, 64, 3), np.uint8)] * 5)
    results = [
        ClipLabel(path, [ClassScore("sit", confidence)], ["sit"], 0)
        for path, confidence in zip(paths, (0.5, 0.9), strict=True)
    ]
    Prediction(results, known_classes=["sit", "wave"]).save(tmp_path / "out")
    browser.get((tmp_path / "out/index.html").as_uri())
    press_keys(browser, Keys.TAB, Keys.ENTER)
    WebDriverWait(browser, 10).until(lambda _: browser.title == "index.mp4")
    press_keys(browser, "2")
    assert [video.labels for video in download_annotations(browser, tmp_path / "data").videos] == [
        ("wave",)
    ] * 2


def test_review_page_of_a_24_hour_video_is_small_and_fits_a_mobile_viewport(
    video_path, tmp_path, browser
):
    times = np.arange(0, 86400, 0.64)
    segments = [
        Segment(INJECTION_STRING, start, start + 3, 0.5, 0.1) for start in range(0, 86400, 20)
    ]
    timeline = Timeline(video_path, 86400, segments, times, {"attention": times % 1})
    [page] = Prediction([timeline]).render_review_files(tmp_path).values()
    (tmp_path / "day.html").write_text(page, encoding="utf-8")
    open_in_narrow_frame(browser, tmp_path / "day.html", 360)
    browser.find_element("id", "current").click()
    press_keys(browser, "a", "r")
    assert "2 of 4320" in browser.find_element("id", "progress").text
    assert run_script(browser, "return document.documentElement.scrollWidth") <= 360
    assert len(browser.find_elements("tag name", "tr")) < 50
    assert len(page) < 10**6


VIDEO_NAME = "day #1/50% a.mp4"


def write_page(video_path, predictions=(), annotations=(), suggested=(), classes=("fall", "sit")):
    """Write `annotations` into the video's data directory, and return the video's page."""
    data_directory = video_path.parent.parent
    if annotations:
        rows = [f"{VIDEO_NAME},{row}" for row in annotations]
        (data_directory / "labels.csv").write_text("\n".join(["video,label,start,end", *rows]))
    segments = [Segment(*values, 0.1) for values in predictions]
    timeline = Timeline(video_path, 60, segments, suggested=suggested)
    output_directory = data_directory.parent / f"out{len(list(data_directory.iterdir()))}"
    output_directory.mkdir()
    [page] = (
        Prediction([timeline], known_classes=classes).render_review_files(output_directory).values()
    )
    (output_directory / "page.html").write_text(page, encoding="utf-8")
    return output_directory / "page.html"


def download_events(browser, video_path):
    return list_video_events(download_annotations(browser, video_path.parent.parent), VIDEO_NAME)


def get_text(browser, element_id):
    return browser.find_element("id", element_id).text


def move_to_bar(browser, item_start, time):
    """Return actions that move to `time` in the detail lane of the bar from `item_start`."""
    script = """
        const bar = detailView.bars.find(({ item }) => item.start === arguments[0]);
        const { clientWidth, clientHeight } = detailView.canvas;
        return [detailView.toPixel(arguments[1]) - clientWidth / 2, bar.top + 9 - clientHeight / 2];
    """
    offsets = map(round, run_script(browser, script, item_start, time))
    canvas = browser.find_element("id", "detail")
    return ActionChains(browser, duration=0).move_to_element_with_offset(canvas, *offsets)


def test_review_page_omits_directories_above_common_ancestor(video_path, tmp_path):
    page = write_page(video_path, [("fall", 5, 7, 0.9)], ["fall,1,2"]).read_text(encoding="utf-8")
    assert tmp_path.name not in page
    assert "file://" not in page
    files = Prediction([Timeline(video_path, 60, [])]).render_review_files(tmp_path, embed=True)
    assert "day" not in files["50% a.html"]


def test_review_page_warns_if_it_cannot_show_the_annotations(video_path, capsys):
    page = write_page(video_path, annotations=["fall,1000,2000"]).read_text(encoding="utf-8")
    assert "No existing annotations were loaded" in page
    assert "far beyond the end" in capsys.readouterr().err


def test_existing_annotations_change_only_by_explicit_edits(video_path, browser):
    annotations = ["fall,2,6", "fall,8,", "sit,10,12", "sit,14,16"]
    open_page(browser, write_page(video_path, [("fall", 2.5, 6, 0.5)], annotations))
    assert "An annotation covers" in get_text(browser, "hint")
    press_keys(browser, "r")
    move_to_bar(browser, 2, 4).click().perform()
    assert get_text(browser, "current") == "Existing annotation: fall, 0:02.0 to 0:06.0"
    press_keys(browser, "r")
    move_to_bar(browser, 10, 11).click().perform()
    press_keys(browser, "1")
    move_to_bar(browser, 14, 15).click().perform()
    press_keys(browser, "x")
    expected = [("fall", 2, 6), ("fall", 8), ("fall", 10, 12)]
    assert download_events(browser, video_path) == expected

    open_page(browser, write_page(video_path))  # a new page shows the result of that review
    move_to_bar(browser, 10, 11).click().perform()
    press_keys(browser, "x")
    assert download_events(browser, video_path) == expected[:2]


def test_undo_after_saving_restores_the_dataset(video_path, browser):
    predictions = [("fall", 10, 23, 0.5), ("sit", 55, 57, 0.6)]
    open_page(browser, write_page(video_path, predictions, ["fall,10,50", "[watched],0,50"]))
    press_keys(browser, "a", "a", "w")
    annotations = download_annotations(browser, video_path.parent.parent)
    assert list_video_events(annotations, VIDEO_NAME) == [("fall", 10, 50), ("sit", 55, 57)]
    assert is_annotated(annotations, VIDEO_NAME, 52)
    press_keys(browser, "w", "u", "u", "u", "u")
    annotations = download_annotations(browser, video_path.parent.parent)
    assert list_video_events(annotations, VIDEO_NAME) == [("fall", 10, 50)]
    assert not any(is_annotated(annotations, VIDEO_NAME, time) for time in (52, 56))


@pytest.mark.parametrize("key", ["a", "r"])
def test_undecided_prediction_does_not_become_background(video_path, browser, key):
    open_page(browser, write_page(video_path, [("fall", 12, 24, 0.3), ("sit", 10, 20, 0.9)]))
    press_keys(browser, key)
    annotations = download_annotations(browser, video_path.parent.parent)
    states = [is_annotated(annotations, VIDEO_NAME, time) for time in (5, 11, 15, 22, 40)]
    assert states == [False, False, False, True, False]


def test_accepted_prediction_within_an_undecided_one_adds_no_background(video_path, browser):
    open_page(browser, write_page(video_path, [("fall", 12, 14, 0.3), ("sit", 10, 20, 0.9)]))
    press_keys(browser, "a")
    annotations = download_annotations(browser, video_path.parent.parent)
    assert list_video_events(annotations, VIDEO_NAME) == [("fall", 12, 14)]
    assert not any(is_annotated(annotations, VIDEO_NAME, time) for time in (5, 11, 18, 40))


def test_second_press_of_w_withdraws_the_whole_video_review(video_path, browser):
    open_page(browser, write_page(video_path, [("fall", 10, 14, 0.5)]))
    press_keys(browser, "a")
    for expected in (True, False):
        press_keys(browser, "w")
        annotations = download_annotations(browser, video_path.parent.parent)
        assert is_annotated(annotations, VIDEO_NAME, 40) == expected
        assert list_video_events(annotations, VIDEO_NAME) == [("fall", 10, 14)]


@pytest.mark.parametrize(("key", "expected"), [("e", [[2, 4], [10, 13]]), ("r", [[2, 4]])])
def test_key_changes_only_the_clicked_prediction(video_path, browser, key, expected):
    open_page(browser, write_page(video_path, [("fall", 2, 4, 0.3), ("fall", 10, 14, 0.9)]))
    move_to_bar(browser, 10, 13).click().perform()
    press_keys(browser, key)
    move_to_bar(browser, 2, 3).click().perform()
    press_keys(browser, "a")
    times = [event[1:] for event in download_events(browser, video_path)]
    assert np.array(times) == pytest.approx(np.array(expected), abs=0.1)


def test_click_selects_and_drag_moves_a_boundary(video_path, browser):
    open_page(browser, write_page(video_path, [("fall", 2, 4, 0.3), ("fall", 10, 14, 0.9)]))
    move_to_bar(browser, 10, 11).click().perform()
    press_keys(browser, "s")
    move_to_bar(browser, 2, 4).click_and_hold().perform()
    move_to_bar(browser, 2, 7).release().perform()
    times = [event[1:] for event in download_events(browser, video_path)]
    assert np.array(times) == pytest.approx(np.array([[2, 7], [11, 14]]), abs=0.1)


def test_zoom_and_frame_step_keys_update_view_range_and_playback_time(video_path, browser):
    open_page(browser, write_page(video_path))
    pause_video(browser, 10.1)
    press_keys(browser, "+", "+", "+", "-", ".", ".", ",")
    assert get_text(browser, "time") == "0:10.20"  # at 5 fps
    start, end = run_script(browser, "return detailView.range")
    assert end - start == pytest.approx(5)
    assert start < 10.2 < end


def test_entering_class_name_adds_event_on_page_without_predictions(video_path, browser):
    open_page(browser, write_page(video_path, classes=()))
    pause_video(browser, 5)
    press_keys(browser, "l", "fal", Keys.ENTER, "l", "fall", Keys.ENTER)
    assert get_text(browser, "class-buttons") == "fall1"
    pause_video(browser, 8)
    press_keys(browser, "e", "l", "sit", Keys.ENTER)
    assert download_events(browser, video_path) == [("fall", 5, 8), ("sit", 8, 9)]


def test_playback_pauses_at_the_end_of_a_suggested_interval(video_path, browser):
    open_page(browser, write_page(video_path, suggested=[(10, 12)]))
    pause_video(browser, 11)
    press_keys(browser, "m", " ")
    WebDriverWait(browser, 20).until(
        lambda _: run_script(browser, "return video.paused && getTime() >= 12")
    )
    assert run_script(browser, "return getTime()") < 15


def test_key_repeat_accepts_only_one_prediction(video_path, browser):
    open_page(browser, write_page(video_path, [("fall", t, t + 1, 0.5) for t in (5, 15, 25)]))
    run_script(
        browser,
        """
        for (const repeat of [false, true, true]) {
            document.body.dispatchEvent(new KeyboardEvent("keydown", { key: "a", repeat }));
        }
    """,
    )
    assert get_text(browser, "progress") == "1 of 3 reviewed; unsaved"


def test_selecting_another_video_file_shows_a_warning(video_path, tmp_path, browser):
    page = write_page(video_path)
    moved_path = video_path.rename(tmp_path / "moved.mp4")
    write_video(tmp_path / "other.mp4", [np.zeros((48, 64, 3), np.uint8)] * 5)
    browser.get(page.as_uri())
    file_input = browser.find_element("css selector", "#file-picker input")
    WebDriverWait(browser, 20).until(lambda _: file_input.is_displayed())
    file_input.send_keys(str(tmp_path / "other.mp4"))
    assert "other.mp4 is not the file" in get_text(browser, "video-warning")
    file_input.send_keys(str(moved_path))
    WebDriverWait(browser, 20).until(lambda _: not file_input.is_displayed())
    assert get_text(browser, "video-warning") == ""


def test_pages_share_classes_and_index_page_shows_review_status(tmp_path, browser):
    timelines = []
    for index, name in enumerate("abcd"):
        write_video(
            tmp_path / f"data/{name}.mp4", [np.full((48, 64, 3), 9 * index, np.uint8)] * 50, fps=5
        )
        segments = [Segment("fall", start, start + 1, 0.5, 0.1) for start in (2, 6)]
        timelines.append(Timeline(tmp_path / f"data/{name}.mp4", 10, segments))
    Prediction(timelines).save(tmp_path / "out")

    for name, keys in (("a", ["l", "sit", Keys.ENTER, "j", "a"]), ("b", ["2"]), ("c", ["r"])):
        open_page(browser, tmp_path / f"out/{name}.html")
        if name != "a":
            WebDriverWait(browser, 20).until(lambda _: "sit" in get_text(browser, "class-buttons"))
        press_keys(browser, *keys)
        if name != "c":
            annotations = download_annotations(browser, tmp_path / "data")
    assert list_video_events(annotations, "b.mp4") == [("sit", 2, 3)]
    browser.find_element("link text", "All videos").click()
    expected = "1 done, 1 started, 1 unsaved, 1 not started"
    WebDriverWait(browser, 20).until(lambda _: get_text(browser, "progress") == expected)
    statuses = [cell.text for cell in browser.find_elements("css selector", "[data-page]")]
    assert statuses == ["Done", "Started, 1 left", "Unsaved, 1 left", "Not started"]


def test_report_fits_a_mobile_viewport_without_shrinking_its_charts(tmp_path, browser):
    run = open_run(FORMAT_1_DIRECTORY / "localization")
    open_in_narrow_frame(browser, create_run_report(run).save(tmp_path, [run]), 390)
    assert run_script(browser, "return document.documentElement.scrollWidth") <= 390
    images = browser.find_elements("tag name", "img")
    assert min(image.size["width"] for image in images) > 600
    assert len(browser.find_elements("tag name", "figcaption")) == len(images)
